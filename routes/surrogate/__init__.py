"""Models of time, loss and failure, fitted to a sweep's results, that predict routes not yet built."""
