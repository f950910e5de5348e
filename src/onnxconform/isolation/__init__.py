"""Running a job in a process of its own, which sees the caller's code as the caller does."""
