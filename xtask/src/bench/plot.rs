//! The bar chart of speed-ups.

const LEFT: f64 = 90.0;
const PIXELS_PER_TIMES: f64 = 240.0;
const ROW: usize = 28;

pub fn bars(results: &[(String, f64)]) -> String {
    let width = LEFT + 60.0 + PIXELS_PER_TIMES * results.iter().map(|result| result.1).fold(1.0, f64::max);
    let (bottom, unchanged) = (results.len() * ROW + 12, LEFT + PIXELS_PER_TIMES);
    let bar = |(index, (name, speed_up)): (usize, &(String, f64))| {
        let (top, len) = (index * ROW + 12, speed_up * PIXELS_PER_TIMES);
        let (baseline, label, value) = (top + 15, LEFT - 8.0, LEFT + len.max(PIXELS_PER_TIMES) + 6.0);
        format!(
            "<text x='{label}' y='{baseline}' text-anchor='end'>{name}</text>\
             <rect x='{LEFT}' y='{top}' width='{len:.0}' height='20' fill='#2f6fb3'/>\
             <text x='{value:.0}' y='{baseline}'>{speed_up:.2}x</text>\n"
        )
    };
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width:.0}' height='{}' font-family='sans-serif' font-size='14'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{}\
         <line x1='{unchanged}' y1='6' x2='{unchanged}' y2='{bottom}' stroke='black' stroke-dasharray='4 3'/>\n\
         <text x='{unchanged}' y='{}' text-anchor='middle'>speed without reopt</text>\n</svg>\n",
        bottom + 26,
        results.iter().enumerate().map(bar).collect::<String>(),
        bottom + 16,
    )
}
