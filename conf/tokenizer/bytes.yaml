# The 256 bytes of UTF-8, and a separator that ends a document.
_target_: lmexp.data.Bytes
