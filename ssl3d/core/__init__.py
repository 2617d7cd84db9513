"""What every other package stands on: errors, settings, files and the workspace. No torch."""
