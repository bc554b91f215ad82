"""Other libraries' MoE interfaces, translated to the native one. See docs/migration.md."""
