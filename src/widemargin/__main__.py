from widemargin.cli.main import main

main()
