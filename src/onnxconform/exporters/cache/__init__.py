"""Work that exports reuse: the dynamo exporter's set-up, and one case's work across its targets."""
