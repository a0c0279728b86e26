from pixrelay.cli import main

main()
