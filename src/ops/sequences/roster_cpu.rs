//! The roster in host memory.

use super::{Admit, Place, Roster, Seat, report};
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
        for (sequence, place) in p.slots.locate().enumerate() {
            let known = |row| p.ids.get(row).is_none_or(|id| (0..p.vocabulary).contains(&id));
            let seat = match place {
                Ok(Place { start, length, source, destination, fresh, .. }) if (start..start + length).all(known) => {
                    owners[start..][..length].fill(sequence as i32);
                    let source = if fresh { -1 } else { source as i32 };
                    Seat { start: start as i32, length: length as i32, source, destination: destination as i32 }
                }
                _ => {
                    let faults = place.err().unwrap_or(Some(Fault::BadIndex)).map_or(0, |fault| fault as u32);
                    report(p.slots.status, faults);
                    Seat { start: 0, length: 0, source: -1, destination: -1 - faults as i32 }
                }
            };
            put(p.roster.seats, sequence, seat);
        }
    }
}
