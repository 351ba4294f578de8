"""Compiled and graph-captured passes, each checked against the eager one."""
