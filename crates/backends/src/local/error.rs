//! Turns I/O errors into backend errors.

use std::io;

use sandgate_jail::errno_of;

use crate::BackendError;

/// Returns a function that turns an I/O error into "cannot `action`: cause". A shortage of
/// resources becomes `NoCapacity`, and any other error is permanent.
pub(super) fn cannot(action: impl std::fmt::Display) -> impl FnOnce(io::Error) -> BackendError {
    const SHORTAGES: [i32; 6] =
        [libc::EAGAIN, libc::ENOMEM, libc::ENOSPC, libc::EDQUOT, libc::EMFILE, libc::ENFILE];
    let action = action.to_string();
    move |error| {
        let message = format!("cannot {action}: {error}");
        if errno_of(&error).is_some_and(|errno| SHORTAGES.contains(&errno)) {
            BackendError::no_capacity(message)
        } else {
            BackendError::permanent(message)
        }
    }
}
