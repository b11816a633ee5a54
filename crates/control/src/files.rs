//! Reading and writing single files, streamed.

use sandgate_link::{
    Payload,
    calls::{ReadFile, Reading, WriteFile, Written},
};

use crate::{Handle, Resend, Result, Upload};

impl Handle {
    pub async fn write_file(&self, call: WriteFile, content: Upload) -> Result<Written> {
        self.upload("write_file", call, Resend::Freely, content).await
    }

    pub async fn read_file(&self, call: ReadFile) -> Result<(Reading, Payload)> {
        self.exchange("read_file", call, Resend::Freely, Upload::None).await
    }
}
