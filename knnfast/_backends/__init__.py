"""A `SearchBackend` for each kind of metric that `NativeIndex` does not compute directly."""
