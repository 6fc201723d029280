//! Argon2id, with the crate's defaults: 19 MiB, two passes. One hash runs at a time, so a crowd costs no more memory.

use anyhow::anyhow;
use argon2::password_hash::SaltString;
use argon2::{Argon2, PasswordHash, PasswordHasher, PasswordVerifier};
use axum::http::StatusCode;
use smol::lock::Semaphore;

use crate::server::{ApiError, ApiResult};

static RUNNING: Semaphore = Semaphore::new(1);
static WAITING: Semaphore = Semaphore::new(32);

pub async fn hash(password: String) -> ApiResult<String> {
    if !(10..=256).contains(&password.chars().count()) {
        return Err(ApiError::invalid("a password needs from 10 to 256 characters; a few words make a good one"));
    }
    Ok(in_turn(move || hash_now(&password)).await?.map_err(|error| anyhow!("cannot hash a password: {error}"))?)
}

/// Takes as long when there is no hash, so the time does not tell which names exist.
pub async fn verify(password: String, hash: Option<String>) -> ApiResult<bool> {
    in_turn(move || match hash.as_deref().map(PasswordHash::new) {
        Some(Ok(hash)) => Argon2::default().verify_password(password.as_bytes(), &hash).is_ok(),
        _ => {
            std::hint::black_box(hash_now(&password).is_ok());
            false
        }
    })
    .await
}

fn hash_now(password: &str) -> argon2::password_hash::Result<String> {
    let salt = SaltString::encode_b64(&limpet_link::random::<16>())?;
    Ok(Argon2::default().hash_password(password.as_bytes(), &salt)?.to_string())
}

async fn in_turn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> ApiResult<T> {
    let busy = || ApiError::new(StatusCode::TOO_MANY_REQUESTS, "THROTTLED", "many are signing in; try again shortly");
    let _place = WAITING.try_acquire().ok_or_else(busy)?;
    let turn = RUNNING.acquire().await;
    // The thread keeps the turn, since it works on if the client hangs up.
    Ok(smol::unblock(move || (work(), turn).0).await)
}
