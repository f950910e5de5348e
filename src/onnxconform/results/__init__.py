"""What users keep: results files, baselines and bundles; and reports on them."""
