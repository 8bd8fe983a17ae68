//! Block order by the extended travelling salesman score (Newell and Pupyrev, 2020): greedily join the two chains
//! whose joining gains most, where a fall-through scores most and a short jump a little.

use std::collections::BinaryHeap;
use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

const JUMP_WEIGHT: f64 = 0.1;
const FORWARD_REACH: f64 = 1024.0;
const BACKWARD_REACH: f64 = 640.0;
/// These two keep the time near linear.
const MAX_CHAIN: usize = 512;
const MAX_SPLIT_CHAIN: usize = 128;
/// Chains whose heat differs more than this stay apart, so that lukewarm code does not dilute hot lines.
const MAX_DENSITY_RATIO: f64 = 100.0;

#[derive(Clone, Copy, Debug)]
pub struct Vertex {
    pub size: u32,
    pub count: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Arc {
    pub from: usize,
    pub to: usize,
    pub weight: f64,
    /// False for a transfer that is a jump wherever its target lies.
    pub can_fall: bool,
}

#[derive(Default)]
struct Chain {
    vertices: Vec<usize>,
    size: u32,
    heat: f64,
    inner: Vec<usize>,
    /// The arcs between this chain and each other, in both directions.
    neighbours: FxHashMap<usize, Vec<usize>>,
    version: u32,
}

impl Chain {
    fn density(&self) -> f64 {
        self.heat / f64::from(self.size.max(1))
    }
}

/// The order of three pieces: X before its cut, X from its cut on, and Y.
type Shape = [usize; 3];
const X1_Y_X2: Shape = [0, 2, 1];
const X2_X1_Y: Shape = [1, 0, 2];
const Y_X2_X1: Shape = [2, 1, 0];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Join {
    /// The bits of a positive float, which sort as it does.
    gain: u64,
    x: std::cmp::Reverse<usize>,
    y: usize,
    cut: usize,
    shape: Shape,
    versions: (u32, u32),
}

struct Layout<'a> {
    vertices: &'a [Vertex],
    arcs: &'a [Arc],
    first: Option<usize>,
    chains: Vec<Chain>,
    /// Each vertex's chain, its index there, and its offset in bytes.
    places: Vec<(usize, usize, u32)>,
}

/// Returns chains of vertices: the one that starts with `first`, then the others, densest first.
pub fn chains(vertices: &[Vertex], arcs: &[Arc], first: Option<usize>) -> Vec<Vec<usize>> {
    let single = |(index, vertex): (usize, &Vertex)| {
        let heat = vertex.count as f64 * f64::from(vertex.size.max(1));
        Chain { vertices: vec![index], size: vertex.size, heat, ..Chain::default() }
    };
    let chains = vertices.iter().enumerate().map(single).collect();
    let places = (0..vertices.len()).map(|index| (index, 0, 0)).collect();
    let mut layout = Layout { vertices, arcs, first, chains, places };
    for (index, arc) in arcs.iter().enumerate().filter(|(_, arc)| arc.from != arc.to) {
        layout.chains[arc.from].neighbours.entry(arc.to).or_default().push(index);
        layout.chains[arc.to].neighbours.entry(arc.from).or_default().push(index);
    }
    layout.join_by_gain();
    layout.join_remaining_fall_throughs();
    let mut chains: Vec<Chain> = layout.chains.into_iter().filter(|chain| !chain.vertices.is_empty()).collect();
    let leads = |chain: &Chain| Some(chain.vertices[0]) == first;
    chains.sort_by(|a, b| leads(b).cmp(&leads(a)).then(b.density().total_cmp(&a.density())));
    chains.into_iter().map(|chain| chain.vertices).collect()
}

impl Layout<'_> {
    fn join_by_gain(&mut self) {
        let mut heap = BinaryHeap::new();
        for (x, chain) in self.chains.iter().enumerate() {
            heap.extend(chain.neighbours.keys().filter_map(|&y| self.best_join(x, y)));
        }
        while let Some(Join { x: std::cmp::Reverse(x), y, cut, shape, versions, .. }) = heap.pop() {
            if versions == (self.chains[x].version, self.chains[y].version) {
                self.join(x, y, cut, shape);
                let others = self.chains[x].neighbours.keys();
                heap.extend(others.filter_map(|&other| self.best_join(x, other).max(self.best_join(other, x))));
            }
        }
    }

    /// Mends the breaks that the limit on a chain's length has left.
    fn join_remaining_fall_throughs(&mut self) {
        let mut arcs: Vec<&Arc> = self.arcs.iter().filter(|arc| arc.can_fall && Some(arc.to) != self.first).collect();
        arcs.sort_by(|a, b| b.weight.total_cmp(&a.weight));
        for arc in arcs {
            let ((x, last, _), (y, first, _)) = (self.places[arc.from], self.places[arc.to]);
            let sizable =
                arc.weight * MAX_DENSITY_RATIO >= self.vertices[arc.from].count.max(self.vertices[arc.to].count) as f64;
            if x != y && first == 0 && last + 1 == self.chains[x].vertices.len() && sizable {
                self.join(x, y, last + 1, X1_Y_X2);
            }
        }
    }

    fn best_join(&self, x: usize, y: usize) -> Option<Join> {
        let (left, right) = (&self.chains[x], &self.chains[y]);
        let (len, ratio) = (left.vertices.len(), left.density() / right.density());
        if len + right.vertices.len() > MAX_CHAIN || ratio.max(1.0 / ratio) > MAX_DENSITY_RATIO {
            return None;
        }
        let between = left.neighbours.get(&y)?;
        let mut tries = vec![(len, X1_Y_X2)];
        // Cutting X pays only where it makes a fall-through into or out of Y.
        for arc in between.iter().map(|&index| &self.arcs[index]).filter(|arc| arc.can_fall && len <= MAX_SPLIT_CHAIN) {
            if right.vertices.first() == Some(&arc.to) && self.places[arc.from].1 + 1 < len {
                tries.extend([X1_Y_X2, X2_X1_Y].map(|shape| (self.places[arc.from].1 + 1, shape)));
            } else if right.vertices.last() == Some(&arc.from) && self.places[arc.to].1 > 0 {
                tries.extend([X1_Y_X2, Y_X2_X1].map(|shape| (self.places[arc.to].1, shape)));
            }
        }
        let whole = if tries.len() > 1 { self.score(&left.inner, x, len, X1_Y_X2, right.size) } else { 0.0 };
        let leader = self.first.map(|first| self.places[first].0);
        let keeps_first = |shape: &Shape| leader != Some(y) && (leader != Some(x) || shape[0] == 0);
        let joins = tries.into_iter().filter(|(_, shape)| keeps_first(shape)).filter_map(|(cut, shape)| {
            let lost = if cut < len { whole - self.score(&left.inner, x, cut, shape, right.size) } else { 0.0 };
            let gain = self.score(between, x, cut, shape, right.size) - lost;
            let versions = (left.version, right.version);
            (gain > 1e-9).then_some(Join { gain: gain.to_bits(), x: std::cmp::Reverse(x), y, cut, shape, versions })
        });
        joins.max()
    }

    /// The score of `arcs` if chain `x` were cut and joined to a chain of `y_size` bytes.
    fn score(&self, arcs: &[usize], x: usize, cut: usize, shape: Shape, y_size: u32) -> f64 {
        let chain = &self.chains[x];
        let cut_offset = chain.vertices.get(cut).map_or(chain.size, |&vertex| self.places[vertex].2);
        let sizes = [cut_offset, chain.size - cut_offset, y_size];
        let mut starts = [0; 3];
        (starts[shape[1]], starts[shape[2]]) = (sizes[shape[0]], sizes[shape[0]] + sizes[shape[1]]);
        let address = |vertex: usize| match self.places[vertex] {
            (chain, _, offset) if chain != x => starts[2] + offset,
            (_, index, offset) if index < cut => starts[0] + offset,
            (.., offset) => starts[1] + offset - cut_offset,
        };
        let one = |arc: &Arc| {
            let distance = f64::from(address(arc.to)) - f64::from(address(arc.from) + self.vertices[arc.from].size);
            let reach = if distance < 0.0 { BACKWARD_REACH } else { FORWARD_REACH };
            let jump = JUMP_WEIGHT * (1.0 - distance.abs() / reach).max(0.0);
            arc.weight * if distance == 0.0 && arc.can_fall { 1.0 } else { jump }
        };
        arcs.iter().map(|&index| one(&self.arcs[index])).sum()
    }

    fn join(&mut self, x: usize, y: usize, cut: usize, shape: Shape) {
        let gone = Chain { version: self.chains[y].version + 1, ..Chain::default() };
        let right = std::mem::replace(&mut self.chains[y], gone);
        let mut left = std::mem::take(&mut self.chains[x]);
        let tail = left.vertices.split_off(cut);
        let unmoved = if shape == X1_Y_X2 { cut } else { 0 };
        let mut pieces = [std::mem::take(&mut left.vertices), tail, right.vertices];
        left.vertices = std::mem::take(&mut pieces[shape[0]]);
        shape[1..].iter().for_each(|&piece| left.vertices.append(&mut pieces[piece]));
        let end_of = |vertex: &usize| self.places[*vertex].2 + self.vertices[*vertex].size;
        let mut offset = left.vertices[..unmoved].last().map_or(0, end_of);
        for (index, &vertex) in left.vertices.iter().enumerate().skip(unmoved) {
            self.places[vertex] = (x, index, offset);
            offset += self.vertices[vertex].size;
        }
        (left.size, left.heat, left.version) = (offset, left.heat + right.heat, left.version + 1);
        left.inner.extend(right.inner);
        left.inner.extend(left.neighbours.remove(&y).unwrap_or_default());
        for (other, arcs) in right.neighbours.into_iter().filter(|(other, _)| *other != x) {
            let theirs = &mut self.chains[other].neighbours;
            theirs.remove(&y);
            theirs.entry(x).or_default().extend(&arcs);
            match left.neighbours.entry(other) {
                Entry::Occupied(mut known) => known.get_mut().extend(arcs),
                Entry::Vacant(new) => _ = new.insert(arcs),
            }
        }
        self.chains[x] = left;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn order(counts: &[u64], arcs: &[(usize, usize, u32)]) -> Vec<Vec<usize>> {
        let vertices: Vec<_> = counts.iter().map(|&count| Vertex { size: 16, count }).collect();
        let arcs: Vec<_> =
            arcs.iter().map(|&(from, to, n)| Arc { from, to, weight: n.into(), can_fall: true }).collect();
        chains(&vertices, &arcs, Some(0))
    }

    #[test]
    fn the_likely_arm_of_a_diamond_falls_through() {
        assert_eq!(order(&[100, 10, 90, 100], &[(0, 1, 10), (0, 2, 90), (1, 3, 10), (2, 3, 90)]), [[0, 2, 3, 1]]);
    }

    #[test]
    fn a_rare_arm_stays_in_a_chain_of_its_own() {
        let found = order(&[9000, 1, 8999, 9000], &[(0, 1, 1), (0, 2, 8999), (1, 3, 1), (2, 3, 8999)]);
        assert_eq!(found, [vec![0, 2, 3], vec![1]]);
    }

    #[test]
    fn a_line_longer_than_the_chain_limit_stays_straight() {
        let arcs: Vec<_> = (0..2999).map(|from| (from, from + 1, 5)).collect();
        assert_eq!(order(&[5; 3000], &arcs), [(0..3000).collect::<Vec<_>>()]);
    }
}
