//! The roster in host memory.

use super::{Admit, Roster, Seat};
use crate::host::Fault;
use crate::ops::rows::put;

impl Roster {
    pub unsafe fn seats<'a>(&self) -> &'a [Seat] {
        // SAFETY: the rule of `ops::rows`.
        unsafe { self.seats.buffer(0, self.sequences as usize).as_slice() }
    }

    pub unsafe fn is_live(&self, row: usize) -> bool {
        // SAFETY: the rule of `ops::rows`.
        unsafe { self.owners.get(row) != Some(-1) }
    }
}

pub unsafe fn admit(p: &Admit) {
    // SAFETY: the rule of `ops::rows`. A place lies within the tokens.
    unsafe {
        let owners = p.roster.owners.buffer(0, p.roster.tokens as usize).as_mut_slice();
        owners.fill(-1);
        for (sequence, place) in p.slots.locate().into_iter().enumerate() {
            let known = |row| p.ids.get(row).is_none_or(|id| (0..p.vocabulary).contains(&id));
            let skipped = |fault: Option<Fault>| Seat {
                start: 0,
                length: 0,
                source: -1,
                destination: -1 - fault.map_or(0, |fault| fault as i32),
            };
            let seat = match place {
                Ok(place) if (place.start..place.start + place.length).all(known) => {
                    owners[place.start..][..place.length].fill(sequence as i32);
                    let source = if place.fresh { -1 } else { place.source as i32 };
                    Seat {
                        start: place.start as i32,
                        length: place.length as i32,
                        source,
                        destination: place.destination as i32,
                    }
                }
                Ok(_) => {
                    p.slots.report(Fault::BadIndex);
                    skipped(Some(Fault::BadIndex))
                }
                Err(fault) => skipped(fault),
            };
            put(p.roster.seats, sequence, seat);
        }
    }
}
