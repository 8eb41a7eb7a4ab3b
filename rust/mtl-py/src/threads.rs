//! The fork-safe thread pool that runs all parallel computation.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use mtl_fuzzy::ProgressMonitor;
use pyo3::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::to_mtl_error;

const MAX_THREAD_COUNT: i64 = 1024;

/// The time between two checks for signals, and between two calls of a progress callback.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// A thread pool and the process that spawned its threads.
struct ProcessPool {
    process_id: u32,
    thread_pool: Arc<ThreadPool>,
}

struct PoolState {
    /// The argument of `set_threads`. 0 selects rayon's default, which reads `RAYON_NUM_THREADS`.
    thread_count: usize,
    pool: Option<ProcessPool>,
}

// This mutex is locked only while the GIL is held, so `os.fork` never copies it while it is locked.
static POOL_STATE: Mutex<PoolState> = Mutex::new(PoolState {
    thread_count: 0,
    pool: None,
});

/// Returns the thread pool of this process, which is created on first use.
///
/// The `Python` token proves that the caller holds the GIL.
pub fn get_thread_pool(_py: Python<'_>) -> PyResult<Arc<ThreadPool>> {
    let mut state = POOL_STATE.lock().unwrap_or_else(PoisonError::into_inner);
    let process_id = std::process::id();
    if let Some(pool) = &state.pool
        && pool.process_id == process_id
    {
        return Ok(Arc::clone(&pool.thread_pool));
    }
    // A forked child inherits the pool without its threads. Dropping it could block, so leak it.
    std::mem::forget(state.pool.take());
    let builder = ThreadPoolBuilder::new()
        .num_threads(state.thread_count)
        .thread_name(|index| format!("mtl-{index}"));
    let thread_pool = Arc::new(builder.build().map_err(to_mtl_error)?);
    state.pool = Some(ProcessPool {
        process_id,
        thread_pool: Arc::clone(&thread_pool),
    });
    Ok(thread_pool)
}

/// Runs `job` in the thread pool with the GIL released, and returns its result.
pub fn run_in_pool<T: Send>(py: Python<'_>, job: impl FnOnce() -> T + Send) -> PyResult<T> {
    let pool = get_thread_pool(py)?;
    Ok(py.detach(|| pool.install(job)))
}

/// Runs `job` in the thread pool, while the calling thread handles signals and calls `progress`.
///
/// An exception from either, such as `KeyboardInterrupt`, cancels the job and is propagated.
pub fn run_with_progress<T: Send>(
    py: Python<'_>,
    progress: Option<Py<PyAny>>,
    job: impl FnOnce(&ProgressMonitor) -> mtl_fuzzy::Result<T> + Send,
) -> PyResult<T> {
    let pool = get_thread_pool(py)?;
    let monitor = &ProgressMonitor::default();
    let progress = progress.as_ref();
    let report_progress = |py: Python<'_>| {
        py.check_signals()?;
        progress.map_or(Ok(()), |callback| {
            callback.call1(py, (monitor.progress(),)).map(drop)
        })
    };
    let (sender, receiver) = channel();
    py.detach(move || {
        pool.in_place_scope(|scope| {
            scope.spawn(move |_| drop(sender.send(job(monitor))));
            loop {
                match receiver.recv_timeout(POLL_INTERVAL) {
                    Ok(result) => return result.map_err(to_mtl_error),
                    Err(RecvTimeoutError::Timeout) => {
                        Python::attach(report_progress).inspect_err(|_| monitor.cancel())?;
                    }
                    Err(error @ RecvTimeoutError::Disconnected) => return Err(to_mtl_error(error)),
                }
            }
        })
    })
}

// The doc comments of the next two functions are their public Python docstrings.

/// Set the number of threads that mtl uses for fitting and prediction.
///
/// The thread pools of Polars, NumPy and PyTorch are not affected.
///
/// Args:
///     count: The number of threads, from 1 to 1024. `None` restores the default, which is
///         `RAYON_NUM_THREADS` if that is set, and otherwise one thread per core.
///
/// Returns:
///     None.
///
/// Raises:
///     MtlError: If `count` is out of range.
///
/// Example:
///     >>> import mtl
///     >>> mtl.set_threads(2)
///     >>> mtl.threads()
///     2
///     >>> mtl.set_threads(None)
#[pyfunction]
pub fn set_threads(count: Option<i64>) -> PyResult<()> {
    let thread_count = match count {
        None => 0,
        Some(count @ 1..=MAX_THREAD_COUNT) => count as usize,
        Some(count) => {
            return Err(to_mtl_error(format!(
                "thread count must be between 1 and {MAX_THREAD_COUNT}, got {count}"
            )));
        }
    };
    let mut state = POOL_STATE.lock().unwrap_or_else(PoisonError::into_inner);
    state.thread_count = thread_count;
    // A pool that was inherited through a fork must not be dropped. `get_thread_pool` leaks it.
    state
        .pool
        .take_if(|pool| pool.process_id == std::process::id());
    Ok(())
}

/// Return the number of threads that mtl uses for fitting and prediction.
///
/// Returns:
///     The size of the thread pool, which this call starts if it is not running.
///
/// Raises:
///     MtlError: If the operating system cannot start the threads.
///
/// Example:
///     >>> import mtl
///     >>> mtl.threads() >= 1
///     True
#[pyfunction]
pub fn threads(py: Python<'_>) -> PyResult<usize> {
    Ok(get_thread_pool(py)?.current_num_threads())
}
