//! Asynchronous work on a thread of its own.

use std::io;
use std::thread::JoinHandle;

use tokio::sync::oneshot;

/// Dropping it ends the work, and closes its sockets.
pub struct Background(Option<(oneshot::Sender<()>, JoinHandle<()>)>);

impl Background {
    /// `prepare` runs on this thread, and yields the work.
    pub fn start<F, E>(name: &str, prepare: impl Future<Output = Result<F, E>>) -> Result<Self, E>
    where
        F: Future<Output = ()> + Send + 'static,
        E: From<io::Error>,
    {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.spawn(runtime.block_on(prepare)?);
        let (stop, stopped) = oneshot::channel::<()>();
        let thread = std::thread::Builder::new().name(name.into()).spawn(move || {
            let _ = runtime.block_on(stopped);
            // A name server that does not answer is not waited for.
            runtime.shutdown_background();
        })?;
        Ok(Self(Some((stop, thread))))
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
