//! RFC 6238 codes as authenticator apps make them: SHA-1, six digits, 30 seconds.

use limpet_link::random;
use serde::{Deserialize, Serialize};
use totp_rs::{Builder, Secret};

#[derive(Clone, Serialize, Deserialize)]
pub struct Totp {
    /// Base32.
    pub secret: String,
    /// The step of the last accepted code. No code is good twice.
    spent: u64,
}

impl Totp {
    pub fn generate() -> Totp {
        Totp { secret: Secret::new_stack(random()).to_base32(), spent: 0 }
    }

    /// Users' names hold nothing that a URI must escape.
    pub fn uri(&self, user: &str) -> String {
        format!("otpauth://totp/Limpet:{user}?secret={}&issuer=Limpet", self.secret)
    }

    /// Accepts a code up to one step away, with any spaces in it, and spends it.
    pub fn accept(&mut self, code: &str, now: u64) -> bool {
        let code: String = code.split_whitespace().collect();
        let Ok(secret) = Secret::try_from_base32(&self.secret) else { return false };
        let step = Builder::new().with_secret(secret).with_skew(1).build_noncompliant().check(&code, now);
        step.filter(|step| *step > self.spent).map(|step| self.spent = step).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_the_rfcs_codes_once_and_only_on_time() {
        let mut totp = Totp { secret: "GEZDGNBVGY3TQOJQGEZDGNBVGY3TQOJQ".into(), spent: 0 };
        assert!(!totp.accept("081804", 1111111109 + 90));
        assert!(totp.accept("081 804\n", 1111111109 + 30));
        assert!(!totp.accept("081804", 1111111109));
        assert!(totp.accept("005924", 1234567890));
    }
}
