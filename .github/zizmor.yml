rules:
  unpinned-uses:
    config:
      # These makers' actions follow their major version. Any other needs a commit's hash.
      policies:
        actions/*: ref-pin
        azure/*: ref-pin
        docker/*: ref-pin
