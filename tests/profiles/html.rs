//! The report page, in headless Chromium.

use std::fs;

use serde_json::Value;

use crate::support::{Scratch, data};

fn drive(scratch: &Scratch, report: &str) -> Value {
    let script = fs::read_to_string(data("drive.js")).unwrap();
    scratch.write("page.html", format!("{}<script>{{{script}}}</script>", scratch.run(report)));
    let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
                 --disable-component-update --disable-sync --user-data-dir=$PWD/chromium";
    let sandbox = if reopt_process::effective_user() == 0 { "--no-sandbox" } else { "" };
    let page = scratch.run(&format!("chromium {flags} {sandbox} --dump-dom file://$PWD/page.html"));
    let parts: Vec<_> = page.split("SEEN").collect();
    assert!(parts.len() == 3 && !parts[0].contains("<script"), "the script did not finish");
    let mut pieces = parts[1].split('%');
    let mut bytes = pieces.next().unwrap().as_bytes().to_vec();
    for piece in pieces {
        bytes.push(u8::from_str_radix(&piece[..2], 16).unwrap());
        bytes.extend(piece[2..].bytes());
    }
    serde_json::from_slice(&bytes).unwrap()
}

#[test]
fn the_page_sorts_filters_zooms_and_shows_source() {
    let scratch = Scratch::recorded("gcc -O0 -g", "orders.c");
    // Without samples the flame graph shows block counts, which are the same in every run.
    scratch.run(
        "grep -v '^{\"stack' p | sed '$d' > q && echo \"{\\\"end\\\":{\\\"records\\\":$(($(wc -l < q) - 1))}}\" >> q",
    );
    let seen = drive(&scratch, "reopt report --html --module program q");
    assert_eq!([&seen["initial"][0], &seen["mostHits"][0], &seen["mostHits"][1]], ["work", "spin", "fibonacci"]);
    assert_eq!(seen["fewestHits"][0], "never_called");
    let by_name: Vec<_> = seen["byName"].as_array().unwrap().iter().filter_map(Value::as_str).collect();
    assert!(by_name.iter().filter(|name| ["apply", "main", "work"].contains(name)).is_sorted());
    assert_eq!(seen["filtered"], serde_json::json!(["fibonacci"]));
    let listing = seen["listing"].as_str().unwrap();
    assert!(listing.contains("1973\tKEEP int fibonacci(int n) { return n < 2"), "{listing}");
    assert!(seen["zoom"][0].as_f64() < Some(0.1) && seen["zoom"][1].as_f64() > Some(0.99), "{}", seen["zoom"]);
    assert!(["Functions run", "Lines run"].iter().all(|label| seen["coverage"].as_str().unwrap().contains(label)));
    assert_eq!(seen["requests"], 0);

    scratch.run("rm orders.c");
    assert!(scratch.run("reopt report --html q").contains("; fibonacci</td>"), "the disassembly replaces the source");
}

#[test]
fn names_stay_text() {
    let scratch = Scratch::new();
    let name = "fibo</script></title><img src=x onerror=alert(1)>\"'&amp;";
    scratch.write("in.prof", format!("main:90:1\n 1: 90 {name}:9\n{name}:9:9\n 1: 9\n 2: 5 {name}:5\n"));
    let seen = drive(&scratch, "reopt report --html in.prof");
    assert_eq!((&seen["filtered"][0], &seen["injected"]), (&name.into(), &0.into()));
    let svg = scratch.run("reopt export in.prof -f flamegraph");
    assert!(svg.contains("&lt;img") && !svg.contains("<img"));
}
