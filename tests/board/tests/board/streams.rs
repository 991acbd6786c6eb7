//! Consoles and vsock connections that lose nothing when a guest or a daemon stops.
