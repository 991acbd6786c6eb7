//! The Landlock rules: no file, TCP port, abstract socket or other process can be reached.

use std::path::Path;

use anyhow::Result;
use landlock::{
    ABI, Access, AccessFs, AccessNet, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetStatus,
    Scope, path_beneath_rules,
};

use super::rules::Sandbox;
use crate::socket;

/// The first that confines connections to Unix sockets. An older kernel enforces what it knows.
const NEWEST: ABI = ABI::V9;

pub(super) fn restrict(sandbox: &Sandbox) -> Result<()> {
    let own = socket::made().map(|file| khv_client::paths::folder(file.path()));
    // A listener may make its folder anew when it restarts, which a rule for the old folder would
    // not follow. seccomp holds the daemon to the frozen paths.
    let anywhere = (!sandbox.dialers.is_empty()).then_some(Path::new("/"));
    let reachable = sandbox
        .socket_folders
        .iter()
        .map(|folder| folder.as_path())
        .chain(anywhere);

    let status = Ruleset::default()
        .handle_access(AccessFs::from_all(NEWEST))?
        .handle_access(AccessNet::from_all(NEWEST))?
        .scope(Scope::from_all(NEWEST))?
        .create()?
        .add_rules(path_beneath_rules(own, AccessFs::RemoveFile))?
        .add_rules(path_beneath_rules(reachable, AccessFs::ResolveUnix))?
        .restrict_self()?;
    if status.ruleset == RulesetStatus::NotEnforced {
        tracing::debug!("this kernel has no Landlock, so seccomp alone confines the daemon");
    }
    Ok(())
}
