//! From the steps that use each value to its offset in the workspace.

use super::Home;
use super::step::Access;
use crate::host::ALIGNMENT;
use std::cmp::Reverse;
use std::ops::Range;

#[derive(Clone, Debug, Default)]
pub(super) struct Place {
    pub bytes: Range<usize>,
    /// While it is alive. Empty if no step names it.
    pub steps: Range<usize>,
}

fn intersect(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

/// The largest values choose first, and each takes the lowest offset that is free for its whole life. So each layer
/// gets the bytes of the one before it, which are still in the cache.
pub(super) fn place<'a>(sizes: &[usize], steps: impl Iterator<Item = &'a Access>) -> Vec<Place> {
    let mut places = vec![Place::default(); sizes.len()];
    for (step, access) in steps.enumerate() {
        for home in access.all() {
            let &Home::Workspace(index) = home else { continue };
            let life = &mut places[index].steps;
            let first = if access.early_writes.contains(home) { step.saturating_sub(1) } else { step };
            *life = if life.end == 0 { first } else { life.start.min(first) }..step + 1;
        }
    }
    let mut order = Vec::from_iter((0..sizes.len()).filter(|&index| !places[index].steps.is_empty()));
    order.sort_by_key(|&index| Reverse(sizes[index]));
    let mut taken_in_step =
        vec![Vec::<Range<usize>>::new(); places.iter().map(|place| place.steps.end).max().unwrap_or(0)];
    for index in order {
        let life = &mut taken_in_step[places[index].steps.clone()];
        let mut taken = life.concat();
        taken.sort_by_key(|other| other.start);
        let start = taken.iter().fold(0, |start, other| match start + sizes[index] <= other.start {
            true => start,
            false => start.max(other.end.next_multiple_of(ALIGNMENT)),
        });
        places[index].bytes = start..start + sizes[index];
        life.iter_mut().for_each(|taken| taken.push(places[index].bytes.clone()));
    }
    places
}

pub(super) fn size(places: &[Place]) -> usize {
    places.iter().map(|place| place.bytes.end.next_multiple_of(ALIGNMENT)).max().unwrap_or(0)
}

/// The host's buffers have been checked against each other and the workspace.
pub(super) fn share_bytes(places: &[Place], a: Home, b: Home) -> bool {
    match (a, b) {
        (Home::Workspace(a), Home::Workspace(b)) => intersect(&places[a].bytes, &places[b].bytes),
        (Home::Lasting { address: a, bytes: m }, Home::Lasting { address: b, bytes: n }) => {
            intersect(&(a..a + m), &(b..b + n))
        }
        (Home::Host(a), Home::Host(b)) => a == b,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(reads: &[usize], writes: &[usize]) -> Access {
        let homes = |values: &[usize]| values.iter().map(|&index| Home::Workspace(index)).collect();
        Access { reads: homes(reads), writes: homes(writes), ..Access::default() }
    }

    #[test]
    fn a_chain_takes_two_buffers_in_turn() {
        let steps = [step(&[], &[0]), step(&[0], &[1]), step(&[1], &[2]), step(&[2], &[3])];
        let places = place(&[1000, 1000, 1000, 1000, 9999], steps.iter());
        assert_eq!(Vec::from_iter(places[..4].iter().map(|place| place.bytes.start)), [0, 1024, 0, 1024]);
        assert_eq!(size(&places), 2048);
    }

    #[test]
    fn a_step_overlaps_the_last_only_if_what_it_touches_early_is_its_own() {
        let early = |reads: &[usize], writes: &[usize]| {
            let Access { reads, writes, .. } = step(reads, writes);
            Access { early_reads: reads.clone(), early_writes: writes.clone(), reads, writes, ..Access::default() }
        };
        let steps = [step(&[], &[0]), step(&[0], &[1]), early(&[], &[2]), step(&[1, 2], &[])];
        let places = place(&[256; 3], steps.iter());
        let overlaps = |access: &Access| access.may_overlap(&steps[1], |a, b| share_bytes(&places, a, b));
        assert!(overlaps(&steps[2]) && overlaps(&early(&[0], &[])) && overlaps(&step(&[1], &[0])));
        assert!(!overlaps(&early(&[1], &[])) && !overlaps(&early(&[], &[0])) && !overlaps(&early(&[], &[1])));
    }

    #[test]
    fn values_that_are_alive_together_never_share_a_byte() {
        let mut seed = 1u64;
        let mut below = |limit: usize| {
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            (seed >> 33) as usize % limit
        };
        for _ in 0..200 {
            let sizes = Vec::from_iter((0..20).map(|_| below(3000)));
            let uses = Vec::from_iter((0..16).map(|_| [below(20), below(20)]));
            let places = place(&sizes, Vec::from_iter(uses.iter().map(|&[from, to]| step(&[from], &[to]))).iter());
            for now in 0..uses.len() {
                let is_in = |steps: &[[usize; 2]], value: &usize| steps.as_flattened().contains(value);
                let alive = Vec::from_iter((0..20).filter(|a| is_in(&uses[..=now], a) && is_in(&uses[now..], a)));
                for (rank, &a) in alive.iter().enumerate() {
                    assert!(places[a].bytes.len() == sizes[a] && places[a].bytes.start.is_multiple_of(ALIGNMENT));
                    assert!(alive[..rank].iter().all(|&b| !intersect(&places[a].bytes, &places[b].bytes)));
                }
            }
        }
    }
}
