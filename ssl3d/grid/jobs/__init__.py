"""What both launchers share: a job, the record of its submission, and the work of its process."""
