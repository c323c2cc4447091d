/** Postgres connections for each contestant. They stay open between rounds. */
export const poolSize = 20
