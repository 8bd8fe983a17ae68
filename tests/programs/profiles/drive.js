// Uses a report page as a person would, and leaves what it saw in the page for the test to read.
"use strict";

const names = () =>
  Array.from(document.querySelectorAll("#functions tbody tr:not([hidden])"), (row) => row.cells[0].textContent);
const click = (selector, text) =>
  Array.from(document.querySelectorAll(selector)).find((element) => element.textContent === text).click();
const seen = { initial: names(), injected: document.querySelectorAll("img").length };

click("th button", "Hits");
seen.mostHits = names();
click("th button", "Hits");
seen.fewestHits = names();
click("th button", "Function");
seen.byName = names();

const search = document.getElementById("filter");
search.value = "FIBO";
search.dispatchEvent(new Event("input"));
seen.filtered = names();

const link = document.querySelector("#functions tbody tr:not([hidden]) a");
link.click();
seen.listing = document.querySelector(link.hash).innerText;

const flames = Array.from(document.querySelectorAll("#flame button"));
const narrowest = flames.reduce((a, b) => (b.offsetWidth <= a.offsetWidth ? b : a));
const share = () => narrowest.offsetWidth / document.getElementById("flame").offsetWidth;
seen.zoom = [share()];
narrowest.click();
seen.zoom.push(share());
seen.coverage = document.getElementById("coverage").innerText;
seen.requests = performance.getEntriesByType("resource").length;

document.documentElement.textContent = `SEEN${encodeURIComponent(JSON.stringify(seen))}SEEN`;
