batchSize: 4
handler:
  side: 64
