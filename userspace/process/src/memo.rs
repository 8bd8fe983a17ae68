//! What has been read from `/proc` about a process that is held. Only our own calls can change that.

use std::any::Any;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

/// At most one value of each type. It is in force for as long as it lives.
pub(crate) type Facts = Mutex<Vec<Box<dyn Any + Send>>>;

#[derive(Default)]
pub(crate) struct Memo(Mutex<Weak<Facts>>);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Memo {
    /// Keeps what is read until the result is dropped or emptied.
    pub fn begin(&self) -> Arc<Facts> {
        let facts = Arc::default();
        *lock(&self.0) = Arc::downgrade(&facts);
        facts
    }

    pub fn or_read<T: Any + Clone + Send, E>(&self, read: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        let Some(facts) = lock(&self.0).upgrade() else { return read() };
        if let Some(known) = lock(&facts).iter().find_map(|fact| fact.downcast_ref::<T>()) {
            return Ok(known.clone());
        }
        read().inspect(|value| lock(&facts).push(Box::new(value.clone())))
    }

    /// Changes the value of this type, if there is one. It is forgotten unless `change` returns true.
    pub fn revise<T: Any>(&self, mut change: impl FnMut(&mut T) -> bool) {
        if let Some(facts) = lock(&self.0).upgrade() {
            lock(&facts).retain_mut(|fact| fact.downcast_mut().is_none_or(&mut change));
        }
    }
}

pub(crate) fn forget_all(facts: &Facts) {
    lock(facts).clear();
}
