"""Running a check from start to finish, in this process or in an isolated one."""
