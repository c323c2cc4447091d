export { LentConnection } from "../../internal/postgres/LentConnection.js"
