from gemmery.cli.main import main

main()
