//! How khv-net follows the settings of the root's own network.
