pub(super) fn maybe_crash() {}
