//! What `anyrdma run` has left in the environment.

use std::env;
use std::path::PathBuf;
use std::sync::OnceLock;

use anyrdma_core::Transport;
use anyrdma_profiles::{Profile, Protocol};
use anyrdma_userspace::launch;

use crate::failure::{Errno, Failure, Outcome};

pub struct Settings {
    pub protocol: Protocol,
    pub profile: Option<&'static Profile>,
    /// The share of arriving packets to drop, from 0 to 1.
    pub loss: f64,
    pub capture: Option<PathBuf>,
    pub sysfs: PathBuf,
}

impl Settings {
    /// As they were at the first call.
    pub fn get() -> Outcome<&'static Self> {
        static SETTINGS: OnceLock<Result<Settings, String>> = OnceLock::new();
        let settings = SETTINGS.get_or_init(Self::read).as_ref();
        settings.map_err(|problem| Failure::new(Errno::INVAL, problem))
    }

    fn read() -> Result<Self, String> {
        let profile = variable(launch::PROFILE, |name| Profile::named(name).ok())?;
        let protocol = variable(launch::TRANSPORT, |name| match name.parse().ok()? {
            Transport::UserRoce => Some(Protocol::Roce),
            Transport::UserIwarp => Some(Protocol::Iwarp),
            _ => None,
        })?;
        let percentage = variable(launch::LOSS, |text| text.parse::<f64>().ok())?;
        Ok(Self {
            protocol: (profile.map(|it| it.protocol).or(protocol)).unwrap_or(Protocol::Roce),
            profile,
            loss: percentage.unwrap_or(0.0) / 100.0,
            capture: env::var_os(launch::CAPTURE).map(PathBuf::from),
            sysfs: env::var_os(launch::SYSFS).map_or("/sys".into(), PathBuf::from),
        })
    }
}

fn variable<T>(name: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<Option<T>, String> {
    let parse = |text: String| parse(&text).ok_or_else(|| format!("{name} cannot be {text:?}"));
    env::var(name).ok().map(parse).transpose()
}
