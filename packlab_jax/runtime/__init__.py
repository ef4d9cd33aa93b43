"""What a job runs on: devices, processes, threads, batches, memory limits and seeds."""
