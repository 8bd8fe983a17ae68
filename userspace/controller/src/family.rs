//! Many processes at once: every one that matches a rule, present and future.
//!
//! The `census` finds them, and the engine does the rest. For each build of a program one pilot is counted and tried
//! like a lone process, and the code from its profile is installed in the others. A child forked after that needs
//! nothing. Restoring needs no memory of a member, since its cache describes itself.

mod census;
mod characters;
mod command;
mod deaths;
mod finding;
mod following;
mod groups;
mod heirs;
mod launched;
mod pods;
mod posting;
mod roster;
mod rule;

pub use reopt_policy::Mode;

pub use self::characters::characters;
pub use self::command::{Outcome, attach, detach};
pub use self::finding::{busiest, find};
pub use self::following::{Family, Settings};
pub(crate) use self::groups::unit_of;
pub(crate) use self::heirs::Ancestor;
pub use self::pods::{Container, Containers, ContainersById, PodCondition, container_id};
pub use self::rule::Rule;
pub use crate::engine::events::{BuildOverview, Event, EventKind, Host, Overview, STANDINGS};
