//! Requests that wait for room on full storage, or for a slow write.
