"""What the Atari scripts load only when a setting asks for it.

No module here imports a script. Each is handed the `globals()` of the script that it serves, so a fork's games are
replayed in the fork's environment, and a fault is raised as that script's RunError.
"""
