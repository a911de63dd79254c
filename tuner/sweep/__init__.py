"""A sweep from start to verdict, as the parent process runs it. It holds no weights, engines or device."""
