from reggaze.cli.main import main

main()
