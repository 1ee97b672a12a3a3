# Groups and their defaults. Every other key has its default in megapack/config/schema.py.
defaults:
  - model: tiny
  - cluster: h100
  - _self_
