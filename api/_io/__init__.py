"""Users' arrays and files, turned into what the runtime takes and back."""
