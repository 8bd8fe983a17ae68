//! Function order by call-chain clustering (Ottoni and Maher, 2017): each function follows its most frequent caller.

const MAX_CLUSTER_BYTES: u64 = 1 << 20;
/// A cluster does not take in one that would thin it out more than this.
const MAX_DILUTION: f64 = 8.0;

#[derive(Clone, Copy, Debug, Default)]
pub struct Member {
    pub size: u64,
    /// Bytes executed.
    pub heat: f64,
    pub best_caller: Option<usize>,
}

/// The members' indices, hottest cluster first.
pub fn order(members: &[Member]) -> Vec<usize> {
    let density = |member: &Member| member.heat / member.size.max(1) as f64;
    let mut clusters: Vec<(Member, Vec<usize>)> = members.iter().enumerate().map(|(i, m)| (*m, vec![i])).collect();
    let mut leaders: Vec<usize> = (0..members.len()).collect();
    let mut by_density = leaders.clone();
    by_density.sort_by(|&a, &b| density(&members[b]).total_cmp(&density(&members[a])));
    for callee in by_density {
        let Some(mut into) = members[callee].best_caller else { continue };
        while leaders[into] != into {
            leaders[into] = leaders[leaders[into]];
            into = leaders[into];
        }
        let (theirs, ours) = (clusters[into].0, clusters[callee].0);
        let joined = Member { size: theirs.size + ours.size, heat: theirs.heat + ours.heat, best_caller: None };
        let dilutes = density(&joined) * MAX_DILUTION < density(&theirs).max(density(&ours));
        if into != callee && joined.size <= MAX_CLUSTER_BYTES && !dilutes {
            let moved = std::mem::take(&mut clusters[callee].1);
            clusters[into].1.extend(moved);
            (clusters[into].0, leaders[callee]) = (joined, into);
        }
    }
    clusters.sort_by(|a, b| density(&b.0).total_cmp(&density(&a.0)));
    clusters.into_iter().flat_map(|(_, members)| members).collect()
}
