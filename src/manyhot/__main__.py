from manyhot.cli import main

main()
