// Builds, copies and counts trees until standard input ends, in compiled code and in the engine itself.
"use strict";

/** @typedef {{left: Tree, right: Tree} | null} Tree */

/** @type {(depth: number) => Tree} */
const build = (depth) => (depth === 0 ? null : { left: build(depth - 1), right: build(depth - 1) });

/** @type {(tree: Tree) => number} */
const size = (tree) => (tree === null ? 0 : 1 + size(tree.left) + size(tree.right));

let done = false;

/** @returns {void} */
function round() {
  if (size(JSON.parse(JSON.stringify(build(12)))) !== 2 ** 12 - 1) {
    process.exit(1);
  }
  if (done) {
    console.log("passed");
  } else {
    setImmediate(round);
  }
}

process.stdin.on("end", () => (done = true)).resume();
console.log("ready");
round();
