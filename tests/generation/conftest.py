import tqdm

# Its thread would outlive the loading of a model, and later checks would not be alone.
tqdm.tqdm.monitor_interval = 0
