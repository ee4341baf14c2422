// An export adds a query, which is a hash of all these files, to each of their imports. So the HTTP cache never mixes
// the files of two exports. version.json has the query that is current.
export const VERSION = new URL(import.meta.url).search;
