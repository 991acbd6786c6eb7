//! What a qcow2 image may not do to the host, nor serving it to the image.
