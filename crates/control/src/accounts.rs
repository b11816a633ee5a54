//! A sandbox's users.

use sandgate_link::calls::{FindAccount, FoundAccount};

use crate::{Handle, Resend, Result, Upload};

impl Handle {
    /// See [`FindAccount`] for `provide`.
    pub async fn account(&self, name: &str, provide: bool) -> Result<FoundAccount> {
        let call = FindAccount { name: name.to_owned(), provide };
        Ok(self.send(call, Resend::Freely, Upload::None).await?.0)
    }

    /// The user of the sandbox's login, or else `fallback`. It is added on first use, and then remembered.
    pub async fn login_account(&self, fallback: &str) -> Result<&FoundAccount> {
        let name = self.sandbox().terms.login.user.as_deref().unwrap_or(fallback);
        self.live.login_account.get_or_try_init(|| self.account(name, true)).await
    }
}
