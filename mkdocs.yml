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
  - index.md
  - tutorial.md
  - migrating.md
  - Training: [guide.md, epochs.md, files.md, parquet.md, keras.md, embeddings.md, tables.md, scheduling.md, checkpoints.md, serving.md, failures.md, monitoring.md]
  - Clusters: [jobs.md, ray.md, yarn.md, kubernetes.md, servers.md]
  - Reference: [guarantees.md, api.md, performance.md, architecture.md]
