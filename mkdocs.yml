site_name: psclient
site_dir: build/docs
theme: readthedocs
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Start: [index.md, install.md, tutorial.md, glossary.md, migrating.md]
  - Train a recommender: [recommender.md, files.md, parquet.md, epochs.md, embeddings.md, keras.md, retraining.md, serving.md]
  - Write your own loop: [guide.md, scheduling.md]
  - Run on a cluster: [jobs.md, kubernetes.md, slurm.md, ray.md, yarn.md, servers.md]
  - Cope with failures: [failures.md, checkpoints.md, guarantees.md]
  - Make it faster: [tuning.md, monitoring.md, performance.md]
  - Reference: [api.md]
  - Work on psclient: [architecture.md, development.md]
