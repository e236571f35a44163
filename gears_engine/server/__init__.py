"""`gears serve`: searches as jobs behind the `/v1/videos` API. `gears --help` imports this, so it imports nothing."""
