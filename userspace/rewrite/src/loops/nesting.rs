//! Telling back-edges from the others. Addresses would not, since compilers rotate loops and put cold blocks last.
//!
//! Each set of blocks that all reach each other is a loop, and its edges to its header are back-edges. Without those,
//! the same sets within it are its inner loops. The header is the block through which the loop is entered. Compilers
//! also make loops with several ways in, by peeling off a first test. Those get their most frequent block, since a
//! header on one arm of a branch would make the other arm an exit.

use std::cmp::Reverse;

/// Deeper loops get the headers that a depth-first search meets first, which bounds the time.
const MAX_DEPTH: usize = 32;

/// Ranks the blocks so that an edge is a back-edge exactly if it does not lead to a lower rank. Block 0 is the entry.
pub(super) fn ranks(mut successors: Vec<Vec<usize>>, runs: &[u64]) -> Vec<usize> {
    for _ in 0..MAX_DEPTH {
        let mut predecessors = vec![Vec::new(); successors.len()];
        for (from, targets) in successors.iter().enumerate() {
            targets.iter().for_each(|&to| predecessors[to].push(from));
        }
        // Kosaraju's algorithm: backward, each search finds one strongly connected component.
        let order = searches(&successors, 0..successors.len()).concat();
        let mut components = searches(&predecessors, order.into_iter().rev());
        components.retain(|blocks| blocks.len() > 1);
        if components.is_empty() {
            break;
        }
        for mut blocks in components {
            blocks.sort_unstable();
            // A case that never ran looks like another way in.
            let is_outside = |from: &usize| runs[*from] > 0 && blocks.binary_search(from).is_err();
            let is_entry = |block: &usize| *block == 0 || predecessors[*block].iter().any(is_outside);
            let entries: Vec<usize> = blocks.iter().copied().filter(is_entry).collect();
            let candidates = if entries.len() == 1 { &entries } else { &blocks };
            let header = candidates.iter().copied().min_by_key(|&block| Reverse(runs[block]));
            blocks.iter().for_each(|&from| successors[from].retain(|&to| Some(to) != header));
        }
    }
    let mut ranks = vec![0; successors.len()];
    for (rank, block) in searches(&successors, 0..successors.len()).concat().into_iter().enumerate() {
        ranks[block] = rank;
    }
    ranks
}

/// For each root that no earlier search has reached, the blocks that a depth-first search finds, as it finishes them.
fn searches(edges: &[Vec<usize>], roots: impl Iterator<Item = usize>) -> Vec<Vec<usize>> {
    let (mut all, mut seen) = (Vec::new(), vec![false; edges.len()]);
    for root in roots {
        if std::mem::replace(&mut seen[root], true) {
            continue;
        }
        let (mut stack, mut finished) = (vec![(root, 0)], Vec::new());
        while let Some((block, tried)) = stack.pop() {
            let Some(&next) = edges[block].get(tried) else {
                finished.push(block);
                continue;
            };
            stack.push((block, tried + 1));
            stack.extend((!std::mem::replace(&mut seen[next], true)).then_some((next, 0)));
        }
        all.push(finished);
    }
    all
}

#[cfg(test)]
mod tests {
    fn back_edges(successors: &[&[usize]], runs: &[u64]) -> Vec<(usize, usize)> {
        let ranks = super::ranks(successors.iter().map(|targets| targets.to_vec()).collect(), runs);
        let edges = successors.iter().enumerate().flat_map(|(from, targets)| targets.iter().map(move |&to| (from, to)));
        edges.filter(|&(from, to)| ranks[to] >= ranks[from]).collect()
    }

    #[test]
    fn nested_loops_keep_their_entries_as_headers_however_hot_the_inner_one_is() {
        assert_eq!(
            back_edges(&[&[1], &[2], &[3], &[2, 4], &[4, 1, 5], &[]], &[1, 9, 99, 99, 20, 1]),
            [(3, 2), (4, 4), (4, 1)]
        );
    }

    #[test]
    fn a_loop_that_is_entered_in_both_arms_gets_their_join() {
        assert_eq!(
            back_edges(&[&[1, 2], &[3], &[3], &[4, 5], &[1, 2], &[]], &[1, 75, 25, 100, 99, 1]),
            [(1, 3), (2, 3)]
        );
    }
}
