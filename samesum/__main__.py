from samesum.cli.app import main

main()
